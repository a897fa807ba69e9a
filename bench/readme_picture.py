"""Runs the README's example, and draws what it says of the first new images of each kind.

python bench/readme_picture.py docs/pictures/flagged.png
"""

import re
import sys
from pathlib import Path

from matplotlib.figure import Figure

COUNT = 10

names = {}
exec(re.search("```python\n(.*?)```", (Path(__file__).parents[1] / "README.md").read_text("utf-8"), re.S)[1], names)
rows = {"New images of\nthe digits 0 to 4": names["known"][400:], "Digits that it\nhas never seen": names["unknown"]}
figure = Figure((9, 2.1), dpi=110, layout="constrained")
for row, (title, images) in zip(figure.subplots(2, COUNT), rows.items(), strict=True):
    out = names["scorer"](images[:COUNT])
    for axes, image, label, is_ood in zip(row, images, out.label, out.is_ood, strict=False):
        colour = "#c62828" if is_ood else "#1565c0"
        axes.imshow(image[0], cmap="gray_r")
        axes.set(xticks=[], yticks=[])
        axes.set_title("flagged" if is_ood else f"a {label}", color=colour, fontsize=10)
        axes.spines[:].set(color=colour, linewidth=2)
    row[0].set_ylabel(title, rotation=0, ha="right", va="center")
figure.savefig(sys.argv[1])
