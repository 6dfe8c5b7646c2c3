# What R finds in the made-up cohort.tsv. In this folder: Rscript expected.R > expected.tsv
suppressMessages(library(lmerTest))
cohort <- read.delim("cohort.tsv", na.strings = "n/a")
cohort$group <- relevel(factor(cohort$group), "control")
cohort$head <- cohort$head / 1e5

results <- function(contrast, mixed) {
  visits <- if (mixed) cohort else subset(cohort, session_id == 1)
  rows <- do.call(rbind, lapply(c("left_hippocampus", "left_CA1", "left_DG"), function(measure) {
    terms <- c(unique(c(contrast, "age", "site", "head")), if (mixed) "(1 | participant_id)")
    model <- (if (mixed) lmer else lm)(reformulate(terms, measure), visits)
    table <- coef(summary(model))
    table <- table[startsWith(rownames(table), contrast), , drop = FALSE]
    df <- if (mixed) table[, "df"] else df.residual(model)
    reach <- qt(0.975, df) * table[, "Std. Error"]
    estimate <- table[, "Estimate"]
    data.frame(contrast, mixed, measure, term = rownames(table), estimate,
               ci_low = estimate - reach, ci_high = estimate + reach, df, p = table[, "Pr(>|t|)"])
  }))
  cbind(rows, q = p.adjust(rows$p, "BH"))
}
all <- rbind(results("group", FALSE), results("age", FALSE), results("group", TRUE), results("age", TRUE))
write.table(format(all, digits = 8, trim = TRUE), sep = "\t", quote = FALSE, row.names = FALSE)
