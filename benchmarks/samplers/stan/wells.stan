data {
  matrix[3020, 7] X;
  array[3020] int<lower=0, upper=1> y;
}
parameters {
  vector[7] beta;
}
model {
  y ~ bernoulli_logit_glm(X, 0, beta);
}
