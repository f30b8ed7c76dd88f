"""Runs the plans of the policy on a model, and keeps the state of each request."""
