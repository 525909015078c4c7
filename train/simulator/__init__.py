"""Predict a cluster from ASTRA-sim's files, measure one to write them, and plan a recipe on one."""
