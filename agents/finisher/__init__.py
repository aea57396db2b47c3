"""Ends a program by enumeration, and solves for the last instruction and its constants."""
