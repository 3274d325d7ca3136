"""The edits that rules offer. Each function yields candidates, the likeliest first.

A rule has measured the fault and the call that makes it. The source text says how to spell the
repair, and what else reads the code that it changes. A rerun decides whether a candidate is right.
"""
