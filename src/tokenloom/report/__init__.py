"""The HTML report: one offline file with the training curves of one or more runs. Writing it needs no PyTorch.

`runs` reads the run folders, `charts` turns their metrics into Plotly figures, and `page` renders `page.html`.
"""
