name: fashion_mnist
root: null # a folder with the four IDX files; null downloads them once, to your cache
url: null # a mirror to download from
timeout: 30 # seconds without an answer
