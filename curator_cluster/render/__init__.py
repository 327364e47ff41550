"""Sentences and tables for people, made from a job's data."""
