"""bpr_peer.py FOLDER SETTINGS PART: implicit's Bayesian personalised ranking."""

import json
import sys

import numpy as np
from implicit.cpu.bpr import BayesianPersonalizedRanking
from recall import recall
from scipy import sparse

pairs = np.load(f"{sys.argv[1]}/pairs.npz")
train = pairs["train"]
model = BayesianPersonalizedRanking(64, num_threads=2, **json.loads(sys.argv[2]))
model.fit(sparse.csr_matrix((np.ones(train.shape[1], np.float32), train), pairs["sizes"]), show_progress=False)
print(recall(model.user_factors, model.item_factors, pairs, sys.argv[3]))
