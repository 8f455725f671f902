"""Fitting and evaluation, written against "ask a question, get a sum"."""
