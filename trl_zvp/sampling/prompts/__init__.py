"""Which prompts to roll out. `trl_zvp.choices` names them."""
