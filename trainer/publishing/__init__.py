"""A publishing folder: how a run writes its versions, and how a server follows them."""
