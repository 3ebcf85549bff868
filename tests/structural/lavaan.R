# Fits the models of lavaan_cases.py, which runs this file.
suppressMessages({library(lavaan); library(jsonlite)})
arguments <- commandArgs(trailingOnly = TRUE)

name_rows <- function(table, columns) {
  group <- if (is.null(table$group)) 1 else match(table$group, unique(table$group))
  names <- paste0(trimws(paste(table$lhs, table$op, table$rhs)), ifelse(group > 1, paste0(".g", group), ""))
  names <- ifelse(table$op == ":=", table$lhs, names)
  setNames(lapply(seq_along(names), function(k) unname(unlist(table[k, columns]))), names)
}

fit_job <- function(job) {
  suppressWarnings(do.call(job$call, c(list(job$syntax, read.csv(job$csv)), job$options)))
}

summarize_fit <- function(fit, job) {
  estimates <- parameterEstimates(fit)
  standardized <- standardizedSolution(fit)[c("est.std", "se")]
  is_phantom <- estimates$op == "=~" & estimates$lhs == estimates$rhs
  table <- cbind(estimates, std = standardized)[!is_phantom, ]
  measures <- suppressWarnings(fitMeasures(fit))
  pattern <- "^(baseline.)?(chisq|df|pvalue|cfi|tli|rmsea|rmsea.ci.[lu].*er|rmsea.pvalue|srmr|logl|aic|bic)(.scaled|.robust)?$"
  result <- list(
    parameters = name_rows(table, c("est", "se", "std.est.std", "std.se")),
    indices = as.list(measures[grepl(pattern, names(measures)) & is.finite(measures)])
  )
  if (!grepl("[<>]|==|lower|upper|=~ 0|group:|x4:z2", job$syntax) && measures[["df"]] > 0) {
    changes <- suppressWarnings(modindices(fit, sort. = TRUE))
    changes <- changes[!changes$lhs %in% lavNames(fit, "ov.x") & changes$op != "~*~", ]
    changes <- changes[changes$op != "~~" | !changes$rhs %in% lavNames(fit, "ov.x"), ]
    if (!is.null(changes$group)) changes <- changes[changes$group == 1, ]
    result$modifications <- name_rows(head(changes, 4), c("mi", "epc"))
  }
  if (isTRUE(job$has_scores)) {
    methods <- if (is.null(job$options$ordered)) c(regression = "regression", bartlett = "Bartlett") else c(regression = "EBM")
    result$scores <- lapply(methods, function(x) unname(lavPredict(fit, method = x)[1:3, , drop = FALSE]))
  }
  result
}

jobs <- fromJSON(arguments[1])
fits <- lapply(jobs, fit_job)
results <- mapply(summarize_fit, fits, jobs, SIMPLIFY = FALSE)
for (name in names(jobs)) {
  if (!is.null(jobs[[name]]$nested_in)) {
    test <- lavTestLRT(fits[[jobs[[name]]$nested_in]], fits[[name]])
    results[[name]]$difference <- c(test[2, "Chisq diff"], test[2, "Df diff"])
  }
}
lines <- sapply(results, toJSON, digits = I(7), na = "null", auto_unbox = TRUE)
writeLines(c(sprintf('{"version": "%s",', packageVersion("lavaan")),
             paste0('"', names(lines), '": ', lines, collapse = ",\n"), "}"), arguments[2])
