"""How far each step of a path departs from a linear prediction, at the blocks' own widths."""
