# The manual as a site: ./run docs. Notebooks are shown with their saved outputs.
project:
  type: website
  output-dir: _site
  post-render: docs/site/finish.py
  render:
    - README.md
    - nbs/index.ipynb
    - nbs/tutorials/*.ipynb
    - docs/*.md

execute:
  enabled: false

format:
  html:
    theme: {light: [cosmo, docs/site/fonts.scss], dark: [darkly, docs/site/fonts.scss]}
    toc: true
    code-overflow: wrap
    html-math-method: mathml
    css: docs/site/style.css

website:
  title: mindcraft_tl
  search: true
  page-navigation: true
  sidebar:
    style: docked
    collapse-level: 2
    contents:
      - section: Start
        contents:
          - {text: Install, href: README.md}
          - {text: The tour, href: nbs/index.ipynb}
          - docs/guide.md
          - nbs/tutorials/explore.ipynb
          - docs/explorer.md
      - section: How does it group words?
        contents:
          - nbs/tutorials/taxonomy.ipynb
          - nbs/tutorials/research.ipynb
          - docs/hierarchy.md
      - section: Where do these differ?
        contents:
          - nbs/tutorials/scenarios.ipynb
          - docs/methods.md
          - docs/suggestions.md
          - nbs/tutorials/directions.ipynb
          - docs/steering.md
          - nbs/tutorials/experiments.ipynb
      - section: Where is that used?
        contents:
          - nbs/tutorials/circuits.ipynb
          - docs/flow.md
          - docs/circuits.md
      - section: Which heads?
        contents:
          - nbs/tutorials/heads.ipynb
          - nbs/tutorials/analogies.ipynb
          - nbs/tutorials/interventions.ipynb
          - nbs/tutorials/meaning_or_spelling.ipynb
          - docs/heads.md
      - section: Can I believe it?
        contents:
          - nbs/tutorials/trust.ipynb
          - docs/trust.md
          - docs/known-answers.md
          - docs/claims.md
      - section: Over a data set
        contents:
          - nbs/tutorials/study.ipynb
          - nbs/tutorials/fairness.ipynb
          - docs/studies.md
          - nbs/tutorials/training.ipynb
          - docs/series.md
      - section: My own measure
        contents:
          - nbs/tutorials/extending.ipynb
          - nbs/tutorials/hooks.ipynb
          - docs/models.md
      - section: Into a paper
        contents:
          - docs/figures.md
          - docs/reports.md
      - section: Reference
        contents:
          - docs/api.md
          - docs/file-format.md
          - docs/performance.md
          - docs/development.md
