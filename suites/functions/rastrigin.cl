// A bowl covered in local minima. It is 0 where all genes are 0.
double evaluate(genome x) {
    double sum = 0;
    FOR_EACH(i, GENES) sum += 10 + x[i] * x[i] - 10 * cos(2 * M_PI * x[i]);
    return TOTAL(sum);
}
