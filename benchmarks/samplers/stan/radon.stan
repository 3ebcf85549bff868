data {
  array[919] int<lower=1, upper=85> county;
  vector[919] floor, y;
}
parameters {
  real<lower=0> sigma_y, sigma_a, sigma_b;
  real mu_a, mu_b;
  vector[85] z_a, z_b;
}
transformed parameters {
  vector[85] a = mu_a + sigma_a * z_a;
  vector[85] b = mu_b + sigma_b * z_b;
}
model {
  [sigma_y, sigma_a, sigma_b] ~ std_normal();
  [mu_a, mu_b] ~ normal(0, 10);
  z_a ~ std_normal();
  z_b ~ std_normal();
  y ~ normal(a[county] + floor .* b[county], sigma_y);
}
