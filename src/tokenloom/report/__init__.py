"""The HTML report: one offline file with the training curves of one or more runs. Only a policy's needs PyTorch.

`runs` reads the run folders, `charts` turns their metrics into Plotly figures, and `page` renders `page.html`.
`data_summary` and `episode_summary` present `tokenloom data show`.
"""
