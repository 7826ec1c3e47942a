"""Networks, the temperature and the replay pool, which the algorithms share."""
