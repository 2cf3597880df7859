// A long, curved valley. It is 0 where all genes are 1.
double evaluate(genome x) {
    double sum = 0;
    FOR_EACH(i, GENES - 1) {
        double across = x[i + 1] - x[i] * x[i], along = 1 - x[i];
        sum += 100 * across * across + along * along;
    }
    return TOTAL(sum);
}
