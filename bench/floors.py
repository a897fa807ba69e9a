"""The least ratio to the fastest peer that each CPU benchmark should reach."""

import re

from results import OURS, Results

# A pattern for the work's name, and its floors with and without 8-bit dot products.
FLOORS = {
    r"kNN, 200,000 × 768, k = 50, 500 queries": (5, 3),
    r"kNN, 200,000 × 768, k = 50, 1 query": (5, 5),
    r"kNN, 100,000 × 2,048, k = 1,000, .*": (2.5, 1.8),
    r"Mahalanobis, 1,000 classes, .* batch 1,024": (2, 1.6),
    r"Mahalanobis, 1,000 classes, .* batch 1": (2.5, 2.5),
    r"Surprise, .* batch 256": (1.1, 1.1),
    r"Surprise, .* batch 1": (2, 2),
    r"Build a bank .*": (1, 1),
    r"kNN with .*|Mahalanobis, 1,000 (equal )?means.*": (0.8, 0.8),
}


def add_floors(results: Results, target: str) -> None:
    has_dot_products = target.endswith(("vnni", "bf16", "dot"))
    for work, times in results.seconds.items():
        peers = [time for name, time in times.items() if not name.startswith(OURS)]
        for pattern, floors in FLOORS.items():
            if re.fullmatch(pattern, work) and peers and OURS in times:
                floor = floors[0 if has_dot_products else 1]
                verdict = "met" if min(peers) >= floor * times[OURS] else "MISSED"
                results.add_detail("Floor", work, OURS, f"{floor}×, {verdict}")
