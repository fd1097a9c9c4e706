"""text_peer.py FOLDER SETTINGS PART: fastText on words and word pairs."""

import json
import sys

import fasttext

folder = sys.argv[1]
settings = json.loads(sys.argv[2])
model = fasttext.train_supervised(f"{folder}/train.txt", dim=16, epoch=5, wordNgrams=2, thread=2, verbose=0, **settings)
print(model.test(f"{folder}/{sys.argv[3]}.txt")[1])
