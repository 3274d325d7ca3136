"""The edits that rules offer. Each function yields candidates, the likeliest first.

A rule has measured the fault and the call that makes it. The source text only says how to spell the
repair, and a rerun decides whether a candidate is right.
"""
