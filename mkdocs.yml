site_name: jaxbayes
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]
markdown_extensions: [tables, pymdownx.highlight, pymdownx.superfences]
validation:
  anchors: warn
  omitted_files: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            separate_signature: true
            # Members that only other layers of the package call.
            filters:
              - "!^_"
              - "!^(entries|needs_itself|users|target|from_target|start|delta_method|require_likelihood|build_record|from_record|get_labels|get_interior_estimate|get_initial_values|linearize_restrictions|refit_resamples|compare_likelihood)$"
            docstring_options: {warnings: false}
nav:
  - index.md
  - coming-from.md
  - Models:
      - models.md
      - data.md
      - distributions.md
      - time-series.md
      - log-density.md
      - solvers.md
      - adapters.md
  - Sampling:
      - sampling.md
      - results.md
      - samplers.md
      - modes.md
      - tempering.md
      - gibbs.md
      - many-chains.md
      - long-runs.md
      - kernels.md
      - adaptation.md
      - exact-draws.md
  - Likelihood:
      - likelihood.md
      - standard-errors.md
      - marginalization.md
      - batches.md
      - calibration.md
  - Posteriors and evidence:
      - conjugate.md
      - approximations.md
      - variational.md
      - evidence.md
      - prediction.md
      - gaussian-processes.md
      - sensitivity.md
  - regression.md
  - Structural models:
      - factor-analysis.md
      - sem.md
      - sem-ordinal.md
      - simultaneous-equations.md
  - performance.md
  - reference.md
  - architecture.md
