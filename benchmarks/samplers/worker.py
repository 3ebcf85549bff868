"""One sampler on one posterior, in a process of its own. It prints a line of JSON for each run."""

import importlib
import json
import os
import pickle
import signal
import sys
import time


def main(sampler, label, name, data, size, reference, seeds, best, limit):
    """Time the mode `label`. With no `seeds`, report only when the first draws are in hand."""
    signal.alarm(0 if seeds else limit)  # Its default action ends even a compiled call.
    modes = importlib.import_module(f"benchmarks.samplers.with_{sampler}").prepare(name, data, size)
    mode = modes[label]
    if not seeds:
        mode.sample(0)
        print(json.dumps({"finished": time.time()}), flush=True)
        return
    from benchmarks.accuracy import least_ess, moments, reported, worst_error

    signal.alarm(5 * limit)
    mode.compile()
    for seed in range(seeds):
        signal.alarm(limit)
        start = time.perf_counter()
        result = mode.sample(seed)
        seconds = time.perf_counter() - start
        signal.alarm(0)
        draws, divergences = mode.read(result)
        draws = reported(draws, name, data)
        ess, error = least_ess(draws, name), worst_error(draws, reference)
        facts = {"seconds": seconds, "ess": ess, "error": error, "divergences": divergences}
        if sampler == "jaxbayes" and reference is None:
            facts["moments"] = moments(draws)
        print(json.dumps({"mode": label, **facts}), flush=True)
        if seed == 0 and ess / seconds < best / 3:
            break


if __name__ == "__main__":
    os.setpgid(0, 0)  # So that the suite can end whatever a sampler has started.
    main(**pickle.load(sys.stdin.buffer))
