data {
  array[11] real x;
  array[11] int<lower=0> y;
}
parameters {
  real<lower=0> rho, alpha;
  vector[11] z;
}
transformed parameters {
  vector[11] f = cholesky_decompose(add_diag(gp_exp_quad_cov(x, alpha, rho), 1e-10)) * z;
}
model {
  rho ~ gamma(25, 4);
  alpha ~ normal(0, 2);
  z ~ std_normal();
  y ~ poisson_log(f);
}
