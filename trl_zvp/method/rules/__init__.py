"""An advantage rule takes `Responses`, and returns a `(B,)` or `(B, T)` tensor. `trl_zvp.choices` names them."""
