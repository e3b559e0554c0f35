"""Tables from elsewhere: the rows that `tables.NAME.init_from` names."""
