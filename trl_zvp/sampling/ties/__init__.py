"""What happens to tied groups. `trl_zvp.choices` names the functions.

Each takes the `(groups,)` kinds rolled out for a batch so far, and whether the rounds for filling it are used up. It
returns the indices of the groups that may be trained on, best first. Too few of them bring another round.
"""
