# Times one case of structural_lavaan.py in a new process, and prints JSON.
job <- jsonlite::fromJSON(commandArgs(trailingOnly = TRUE)[1])
measure_seconds <- function(expression) sum(system.time(expression, gcFirst = FALSE)[1:2])
data <- read.csv(job$csv)
import <- measure_seconds(suppressMessages(library(lavaan)))
fit_model <- function() {
  fit <- do.call(job$call, c(list(job$syntax, data), job$options))
  parameterEstimates(fit)
  chi_square <<- fitMeasures(fit)[["chisq"]]
}
seconds <- sapply(seq_len(job$call_count), function(k) measure_seconds(fit_model()))
cat(jsonlite::toJSON(list(import = import, seconds = I(seconds), chi_square = chi_square),
                     auto_unbox = TRUE, digits = NA))
