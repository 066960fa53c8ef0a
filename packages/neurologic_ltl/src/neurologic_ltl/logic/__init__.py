"""Formulas, their automata and their completion plans. Nothing here imports torch.

Each module builds on the earlier ones:

- `symbols`: a text as bytes with word boundaries, which is the input of every automaton.
- `formula`, `parser`, `inflection`: the syntax tree, its parsers, and English word forms.
- `matching`, `matcher`: what a phrase matches, and an Aho-Corasick automaton for many phrases.
- `dfa`, `temporal`, `automata`, `lengths`: a DFA for each kind of condition.
- `clauses`: a formula as a Boolean tree of such conditions, and `satisfies`.
- `segments`: the token sequences that plans are made of.
- `additive_planner`, `joint_planner`: the tokens that complete a text, and their number.

A *gap* is the text between two words. A *leaf* is a condition that has its own DFA.
"""
