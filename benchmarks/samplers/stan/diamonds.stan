data {
  matrix[5000, 24] X;
  vector[5000] y;
}
parameters {
  vector[24] beta;
  real alpha;
  real<lower=0> sigma;
}
model {
  beta ~ std_normal();
  alpha ~ student_t(3, 8, 10);
  sigma ~ student_t(3, 0, 10);
  y ~ normal_id_glm(X, alpha, beta, sigma);
}
