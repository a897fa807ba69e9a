"""A probe for every update and every regularisation: fitted together, and by a loop of LogisticRegression.

    python bench/probe_speed.py DATA --cache CACHE --bf16

Both get the same standardised float32 rows: 3,000 to fit, and 2,000 to measure the accuracy. Our time includes the
standardising. Both get one thread, because on two, scikit-learn's pools can fight and slow it severalfold.
"""

import time

import torch
from backbones import Backbone, parser_for
from sklearn.linear_model import LogisticRegression
from tables import print_table
from threadpoolctl import threadpool_limits

from trajkern import Activations
from trajkern.core.sampling import stratified_split
from trajkern.probes.logistic import Design, Regression, fit_logistic
from trajkern.probes.training import COSTS, sources_of


def race(acts: Activations) -> list[object]:
    fit, held = stratified_split(acts, 2000, 0)
    acts, count = acts[torch.cat([fit, held])], len(fit)
    inputs, labels, truth = (
        [source(acts) for source in sources_of("updates", acts)],
        acts.labels[:count],
        acts.labels[count:],
    )

    start = time.perf_counter()
    designs = [Design(rows) for rows in inputs]
    solutions = fit_logistic([Regression(design, COSTS) for design in designs], labels, int(labels.max()) + 1)
    ours = time.perf_counter() - start
    our_labels = torch.cat(
        [(d.rows[count:] @ weights.mT).argmax(2) for d, weights in zip(designs, solutions, strict=True)]
    )

    arrays = [design.rows[:, :-1].contiguous().numpy() for design in designs]
    start = time.perf_counter()
    peers = [(LogisticRegression(C=c, max_iter=1000).fit(x[:count], labels.numpy()), x) for x in arrays for c in COSTS]
    theirs = time.perf_counter() - start
    their_labels = torch.stack([torch.from_numpy(peer.predict(x[count:])) for peer, x in peers])

    accuracies = [f"{100 * float((each == truth).double().mean()):.2f}" for each in (our_labels, their_labels)]
    return [len(peers), ours, theirs, f"{theirs / ours:.1f}×", " and ".join(accuracies)]


def main() -> None:
    options = parser_for(__doc__).parse_args()
    cases = [(model, data) for model in options.models for data in ("cifar10", "cifar100")]
    torch.set_num_threads(1)
    threadpool_limits(1)
    print_table(
        "On one thread",
        ["Model", "Data", "Probes", "trajkern, s", "scikit-learn, s", "Ratio", "Mean accuracy of each"],
        ([model, data, *race(Backbone(model, options)[f"{data}_train"])] for model, data in cases),
    )


if __name__ == "__main__":
    main()
