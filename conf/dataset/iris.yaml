# Fisher's Iris data, unscaled.
name: iris
classes: 2 # 2: the first 100 rows, with no test split. 3: all 150, with a fifth held out as the test split
