# The first 100 rows of Fisher's Iris data (two species), unscaled. Evaluation uses the same rows.
name: iris
