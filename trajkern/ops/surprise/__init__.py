"""How far each step of a path departs from its prediction."""
