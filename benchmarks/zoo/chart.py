"""The README's chart."""

import matplotlib
from matplotlib.figure import Figure

TITLES = {
    "tv_mobilenet": "MobileNetV3 (torchvision)",
    "hf_bert": "BERT (Transformers)",
    "pyg_gcn": "GCN (PyG)",
    "pyg_gin": "GIN on batches of graphs (PyG)",
    "tabm": "TabM",
    "torchfm_deepfm": "DeepFM (torchfm)",
    "zuko_nsf": "spline flow (Zuko)",
    "torchdiffeq_rk4": "neural ODE (torchdiffeq)",
    "pyro_vae": "VAE (Pyro)",
    "sb3_ppo": "PPO (Stable-Baselines3)",
    "word_lm_lstm": "LSTM language model",
    "sine_lstm_f64": "LSTM cells in float64",
    "nanogpt": "small GPT",
    "transformer_encoder": "transformer encoder",
    "padded_transformer": "transformer on many lengths",
    "packed_lstm_tagger": "LSTM on packed sequences",
    "tcn": "temporal convolutions",
    "nbeats": "N-BEATS",
    "example_vae": "VAE",
    "example_mnist_cnn": "MNIST CNN",
    "dcgan": "DCGAN",
    "siren": "SIREN",
    "mixup_numpy": "MLP with mixup",
    "kan": "KAN",
    "mlp_logs_item": "MLP that logs its accuracy",
    "pinn_burgers": "physics-informed net",
    "dqn": "DQN",
    "sac": "soft actor-critic",
}


def draw(ratios, path):
    names = sorted(ratios, key=ratios.get)
    figure = Figure(figsize=(7.5, 0.8 + 0.18 * len(names)), layout="constrained")
    axes = figure.subplots()
    bars = axes.barh([TITLES[name] for name in names], [ratios[name] for name in names], color="#3b75af")
    axes.bar_label(bars, fmt="%.1f", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.6)
    axes.set_xlabel("times as fast as a plain loop, on one core")
    axes.tick_params(labelsize=8)
    axes.margins(x=0.06, y=0.01)
    axes.spines[["top", "right"]].set_visible(False)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
