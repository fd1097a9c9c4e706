"""The A3C example against Stable-Baselines3's A2C: the time until CartPole's last 100 episodes average 475."""

import time
from statistics import mean, median

import torch

from benchmarks import workloads
from benchmarks.measuring import column, heading, in_turns, row

SOLVED, MOST_SECONDS = 475, 120
A2C_SETTINGS = {"n_steps": 16, "learning_rate": 2e-3}


def with_hogwild(workers, seed, **flags):
    torch.manual_seed(seed)
    job = workloads.job_of("a3c")(**flags)
    result = workloads.train(job, workers=workers, seed=seed, seconds=MOST_SECONDS)
    return {"seconds": result.seconds, "moves": result.samples, "solved": result.stopped == "callback"}


def with_a2c(seed, **settings):
    """With the example's games, length and rate, on one thread."""
    from stable_baselines3 import A2C
    from stable_baselines3.common.env_util import make_vec_env

    torch.set_num_threads(1)
    agent, started = (
        A2C("MlpPolicy", make_vec_env("CartPole-v1", 8, seed), seed=seed, **A2C_SETTINGS | settings),
        time.monotonic(),
    )

    def is_solved():
        return len(agent.ep_info_buffer) == 100 and sum(column(agent.ep_info_buffer, "r")) >= 100 * SOLVED

    def goes_on(variables, _):
        return not (variables["dones"].any() and is_solved()) and time.monotonic() - started < MOST_SECONDS

    agent.learn(10**9, goes_on)
    return {"seconds": time.monotonic() - started, "moves": agent.num_timesteps, "solved": is_solved()}


def run(data, repeats):
    contenders = {
        "hogwild, 2 workers": lambda turn: with_hogwild(2, turn),
        "hogwild, 1 worker": lambda turn: with_hogwild(1, turn),
        "Stable-Baselines3's A2C": with_a2c,
    }
    heading("CartPole, five seeds", "solved", "median seconds", "each seed", "moves a second")
    for name, runs in in_turns(contenders, 5).items():
        seconds, rate = column(runs, "seconds"), mean(each["moves"] / each["seconds"] for each in runs)
        each = ", ".join(f"{value:.0f}" for value in seconds)
        row(name, sum(column(runs, "solved")), f"{median(seconds):.1f}", each, f"{rate:,.0f}")
