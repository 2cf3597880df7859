set terminal svg size 900,720 font "sans-serif,14" background "white"
set output "latency.svg"
set datafile separator ","
set multiplot layout 2,2 title "SIMULATED all-reduce on the nurion profile, one rank a node"
set logscale xy
set xtics 16,4
unset mxtics
set xrange [13:5000]
set ytics (1, 2, 3, 5, 10, 20, 30, 50, 100, 200)
set xlabel "nodes"
set ylabel "latency (ms)"
set grid linecolor "#cccccc"
set border 3
set tics nomirror
set key top left reverse Left samplen 2 height -0.5 spacing 0.9

array names = ["ring", "hierarchical-ring:group=8", "rabenseifner", "torus2d"]
array titles = ["ring", "hierarchical ring", "Rabenseifner", "2D torus"]
array colors = ["#0072b2", "#999999", "#009e73", "#d55e00"]
array markers = [5, 13, 9, 7]
rows(line) = sprintf("< grep '^%s,%s,[0-9]*,%d000000,' latencies.csv", allocation, names[line], size)

do for [allocation in "packed scattered"] {
    do for [size = 4:100:96] {
        set title sprintf("%d MB, %s nodes", size, allocation)
        set yrange [(size == 4 ? 1.3 : 33):(size == 4 ? 30 : 230)]
        plot for [line = 1:4] rows(line) using 3:($5 / 1000) with linespoints linewidth 2 \
            linecolor rgb colors[line] pointtype markers[line] pointsize 0.6 title titles[line]
        unset key
    }
}
unset multiplot
