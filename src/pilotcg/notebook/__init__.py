"""What a Jupyter kernel under pilotcg tells its user. `pilotcg.ipython` is the extension that says it."""
