"""One run on several processes, each of which renders a share of every step's views.

Every rank holds the whole model. They exchange what their views left, and each then takes the step
that one process would. Rank 0 leads: it alone scores, saves and decides when to stop.
"""
