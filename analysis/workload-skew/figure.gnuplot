set terminal svg size 900,380 font "sans-serif,14" background "white"
set output "study.svg"
set datafile separator ","
set multiplot layout 1,2
set border 3
set tics nomirror
set grid ytics linecolor "#cccccc"
set yrange [0:*]
unset key
array colors = ["#999999", "#0072b2", "#d55e00"]

set title "Delay after one dgemm, in each step"
set ylabel "ms after the first rank"
set xrange [0.5:4.5]
set xtics ("n1" 1, "n2" 2, "n3" 3, "n4 (slow)" 4)
plot for [node = 1:4] "skew.csv" skip 1 using (node + 0.4 * (rand(0) - 0.5)):(column(node + 1)) \
    with points pointtype 7 pointsize 0.4 linecolor rgb "#333333"

set title "Time of a step, by table"
set ylabel "ms"
set xrange [0.5:3.5]
set xtics ("none" 1, "balanced" 2, "skewed" 3)
plot for [table = 1:3] "steps.csv" skip 1 using (table + 0.08 * ($1 - 3)):(column(table + 1)) \
    with points pointtype 7 pointsize 0.6 linecolor rgb colors[table]
unset multiplot
