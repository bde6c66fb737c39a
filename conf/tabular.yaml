# udrl tabular: episodic UDRL on a finite MDP.
defaults:
  - sections/mdp
  - sections/tabular
  - _self_
  - mdp: counterexample

out: null  # by default results/tabular
