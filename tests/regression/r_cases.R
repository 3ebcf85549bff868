# Called by r_cases.py with: the data, the calls as JSON, the rows to predict, the output file.
suppressMessages({library(lme4); library(glmmTMB); library(splines); library(jsonlite)})
arguments <- commandArgs(TRUE)
d <- read.csv(arguments[1], stringsAsFactors = TRUE)
for (name in c("g", "h", "item")) d[[name]] <- factor(d[[name]])
new <- d[fromJSON(arguments[3]) + 1, ]
new$x <- new$x + 0.25
tight <- lmerControl("bobyqa", optCtrl = list(rhoend = 1e-10))

describe <- function(call) {
  fit <- eval(parse(text = call))
  is_tmb <- inherits(fit, "glmmTMB")
  table <- coef(summary(fit))
  blocks <- if (is_tmb) unlist(VarCorr(fit), FALSE) else if (inherits(fit, "merMod")) VarCorr(fit)
  if (is_tmb) table <- rbind(table$cond, table$zi)
  prediction <- predict(fit, new, type = "response", se.fit = TRUE)
  list(
    log_likelihood = c(logLik(fit)), estimate = I(table[, 1]), stderr = I(table[, 2]),
    sds = I(sort(unname(c(numeric(), unlist(lapply(blocks, attr, "stddev")))))),
    prediction = unname(prediction$fit), prediction_stderr = unname(prediction$se.fit)
  )
}
results <- lapply(fromJSON(arguments[2]), describe)
lines <- paste0('"', names(results), '": ', sapply(results, toJSON, auto_unbox = TRUE, digits = I(9)))
writeLines(c("{", paste(lines, collapse = ",\n"), "}"), arguments[4])
