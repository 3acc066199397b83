"""Checks graphs in a worker process, so that a crash or a hang is reported with its seed."""

import multiprocessing

import numpy as np
import onnx

import kiln
from random_graphs.agreement import find_mismatch
from random_graphs.steps import generate

SECONDS_PER_GRAPH = 120
# A fork would inherit the locks of other threads.
PROCESSES = multiprocessing.get_context("spawn")


def check(seed, options):
    graph = generate(seed)
    model = graph.finish()
    if options.save:
        options.save.mkdir(parents=True, exist_ok=True)
        onnx.save(model, options.save / f"{seed}.onnx")
        for run, feed in enumerate(graph.feeds + graph.extreme_feeds):
            np.savez(options.save / f"{seed}-{run}.npz", **feed)
    try:
        return find_mismatch(graph, model, options.target)
    except kiln.Error as error:
        return str(error)


def work(seeds, options, pipe):
    for seed in seeds:
        pipe.send(check(seed, options))


def check_all(seeds, options):
    """Yields each seed with its failure or None. A worker that dies or hangs is replaced."""
    while seeds:
        receiver, sender = PROCESSES.Pipe(duplex=False)
        worker = PROCESSES.Process(target=work, args=(seeds, options, sender), daemon=True)
        worker.start()
        sender.close()
        while seeds:
            seed, seeds = seeds[0], seeds[1:]
            if not receiver.poll(SECONDS_PER_GRAPH):
                worker.kill()
            try:
                yield seed, receiver.recv()
            except EOFError:
                worker.join()
                yield seed, f"crashed or hung, with exit code {worker.exitcode}"
                break
