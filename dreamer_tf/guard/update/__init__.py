"""The staged update and checked acting, which refuse anything that is not finite."""
