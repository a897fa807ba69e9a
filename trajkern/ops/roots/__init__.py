"""The signed square roots of blocks' states, laid side by side as the path that `LinearSurprise` reads."""
