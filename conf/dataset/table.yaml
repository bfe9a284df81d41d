# model=mlp dataset=table dataset.path=churn.csv dataset.label=churned
name: table
path: ??? # CSV, TSV or Parquet
label: null # the column to predict
task: auto # classification or regression
val: null # a share of the rows, or their number
test: 0.2 # the same, or another file
drop: [] # columns to leave out
categorical: [] # columns to read as categories, whatever they look like; only an empty cell is missing there
drop_unlabelled: false # leave out rows that have no label
match_case: auto # `a` and `A` are two categories, with a warning. true gives none, and false makes them one
missing: [] # what stands for no value, besides an empty cell and, among numbers, NA, NaN and null
separator: null # comma, semicolon, tab and bar are recognised
decimal: point # or comma
thousands: null # comma, point or space
encoding: null # if it is not Unicode: cp1252, for one
header: null # the number of its line; 0 if there is none
footer: null # rows to leave out at the end
