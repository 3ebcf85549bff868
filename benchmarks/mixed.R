# Called by mixed.py with: the package, the reference directory, the repeat budget in seconds, and
# the cases. It prints "case first warm log-likelihood" for each case that the package can fit.
arguments <- commandArgs(TRUE)
package <- arguments[1]
suppressMessages(suppressWarnings(library(package, character.only = TRUE)))

build_call <- function(name, reference, d) {
  formula <- as.formula(reference$formula)
  is_reml <- reference$method == "REML"
  if (package == "glmmTMB") {
    if (grepl("agq", name)) return(NULL)
    zeros <- as.formula(if (is.null(reference$zi_formula)) "~0" else reference$zi_formula)
    return(function() glmmTMB(formula, d, get(reference$family), zeros, REML = is_reml))
  }
  switch(reference$family,
    gaussian = function() lmer(formula, d, REML = is_reml),
    function() glmer(formula, d, get(reference$family), nAGQ = if (grepl("agq", name)) 25 else 1)
  )
}

for (name in arguments[-(1:3)]) {
  parts <- strsplit(name, "/")[[1]]
  description <- jsonlite::fromJSON(file.path(arguments[2], paste0(parts[1], ".json")))
  d <- read.csv(file.path(arguments[2], description$data))
  for (x in names(description$factors)) d[[x]] <- factor(d[[x]], description$factors[[x]]$levels)
  for (x in names(description$groups)) d[[x]] <- factor(d[[x]])
  call <- build_call(name, description$fits[[parts[2]]], d)
  if (is.null(call)) next
  time_fit <- function() {
    start <- sum(proc.time()[1:2])
    fit <<- suppressWarnings(call())
    vcov(fit)
    sum(proc.time()[1:2]) - start
  }
  first <- time_fit()
  count <- min(7, floor(as.numeric(arguments[3]) / first))
  warm <- if (count) median(replicate(count, time_fit())) else first
  cat(name, first, warm, format(c(logLik(fit)), digits = 12), "\n")
  flush(stdout())
}
