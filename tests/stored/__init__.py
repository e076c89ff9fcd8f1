"""Tests of what users have stored with earlier releases."""
