//! Renders the network as SVG, with each link colored by its utilization.

use std::f64::consts::TAU;

use anyhow::Result;
use itertools::Itertools;
use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::{PhaseSolution, summary};
use crate::collectives::collective::Collective;
use crate::collectives::synthesis::fraction_to_f64;
use crate::collectives::topology::Topology;
use crate::util::outputs::SIGNATURE;

/// The width and height of one phase's panel, in pixels.
const PANEL_SIZE: u32 = 900;
/// The radius of the circle of hosts, in pixels.
const HOST_RADIUS: f64 = 340.0;
/// With more nodes, labels would overlap.
const MAX_LABELED_NODES: usize = 160;
const CUT_COLOR: RGBColor = RGBColor(230, 159, 0);

type SvgArea<'a> = DrawingArea<SVGBackend<'a>, Shift>;
type Position2d = (f64, f64);

/// Renders one panel per phase, side by side.
pub fn render_svg(
    topology: &Topology,
    collective: Collective,
    solutions: &[PhaseSolution],
) -> Result<String> {
    let mut svg = format!("<!-- {SIGNATURE} -->\n");
    {
        let size = (PANEL_SIZE * solutions.len() as u32, PANEL_SIZE);
        let page = SVGBackend::with_string(&mut svg, size).into_drawing_area();
        page.fill(&WHITE)?;
        let points = compute_positions(topology);
        for (area, solution) in page
            .split_evenly((1, solutions.len()))
            .iter()
            .zip(solutions)
        {
            draw_links(area, topology, &points, solution)?;
            draw_nodes(area, topology, &points, solution)?;
            draw_legend(area, collective, solution)?;
        }
        page.present()?;
    }
    Ok(svg)
}

/// Computes a radial layout: hosts on the outer circle, and each switch tier on a smaller one,
/// ordered by the mean angle of each switch's neighbors.
fn compute_positions(topology: &Topology) -> Vec<Position2d> {
    let (host_count, node_count) = (topology.hosts().len(), topology.names().len());
    let tiers = topology.compute_tiers();
    let nodes_by_tier = (0..node_count).into_group_map_by(|&node| tiers[node]);
    let mut neighbors = vec![Vec::new(); node_count];
    for link in topology.links() {
        neighbors[link.to].push(link.from);
    }
    let mut points = vec![(0.0, 0.0); node_count];
    for (tier_index, (_, tier)) in nodes_by_tier.iter().sorted().enumerate() {
        let mean_angle = |node: usize| {
            let neighbor_points = neighbors[node].iter().map(|&other| points[other]);
            let (x, y): Position2d =
                neighbor_points.fold((0.0, 0.0), |sum, p| (sum.0 + p.0, sum.1 + p.1));
            y.atan2(x).rem_euclid(TAU)
        };
        let angles = tier.iter().map(|&node| {
            (
                if node < host_count {
                    0.0
                } else {
                    mean_angle(node)
                },
                node,
            )
        });
        let order = angles.sorted_by(|a, b| a.0.total_cmp(&b.0)).collect_vec();
        let radius = HOST_RADIUS * (1.0 - tier_index as f64 / nodes_by_tier.len() as f64);
        for (index, &(_, node)) in order.iter().enumerate() {
            let (sin, cos) = (TAU * (index as f64 + 0.5) / order.len() as f64).sin_cos();
            points[node] = (radius * cos, radius * sin);
        }
    }
    points
}

/// Offsets each link to its right, so that both directions of a cable are visible.
fn draw_links(
    area: &SvgArea,
    topology: &Topology,
    points: &[Position2d],
    solution: &PhaseSolution,
) -> Result<()> {
    let links = topology.links();
    let max_bandwidth = links.iter().map(|link| link.bandwidth).max().unwrap_or(1) as f64;
    for (link, &load) in links.iter().zip(&solution.packing.loads) {
        let (from, to) = (points[link.from], points[link.to]);
        let width = 1.0 + 3.0 * link.bandwidth as f64 / max_bandwidth;
        let (sin, cos) = (to.1 - from.1).atan2(to.0 - from.0).sin_cos();
        let offset = 1.0 + width / 2.0;
        let ends = [from, to].map(|(x, y)| to_pixel((x - offset * sin, y + offset * cos)));
        let style = get_load_color(fraction_to_f64(load)).stroke_width(width.round() as u32);
        area.draw(&PathElement::new(ends, style))?;
    }
    Ok(())
}

fn draw_nodes(
    area: &SvgArea,
    topology: &Topology,
    points: &[Position2d],
    solution: &PhaseSolution,
) -> Result<()> {
    let has_labels = points.len() <= MAX_LABELED_NODES;
    let size = if has_labels { 6 } else { 2 };
    let font = TextStyle::from(("sans-serif", 12)).pos(Pos::new(HPos::Center, VPos::Center));
    for (node, (name, &(x, y))) in topology.names().iter().zip(points).enumerate() {
        let is_in_cut = solution
            .bottleneck
            .nodes
            .binary_search(&(node as u32))
            .is_ok();
        let style = if is_in_cut { CUT_COLOR } else { BLACK }.filled();
        let (pixel_x, pixel_y) = to_pixel((x, y));
        if node < topology.hosts().len() {
            area.draw(&Circle::new((pixel_x, pixel_y), size, style))?;
        } else {
            let corners = [
                (pixel_x - size, pixel_y - size),
                (pixel_x + size, pixel_y + size),
            ];
            area.draw(&Rectangle::new(corners, style))?;
        }
        if has_labels {
            let label_scale = 1.0 + 28.0 / x.hypot(y);
            area.draw_text(name, &font, to_pixel((x * label_scale, y * label_scale)))?;
        }
    }
    Ok(())
}

fn draw_legend(area: &SvgArea, collective: Collective, solution: &PhaseSolution) -> Result<()> {
    let (phase, rate) = (solution.phase, summary::format_rate(solution.packing.algbw));
    let title = format!("Link loads for {collective}: {phase} trees at {rate}");
    area.draw_text(&title, &("sans-serif", 22).into(), (20, 16))?;
    let (font, bottom) = (TextStyle::from(("sans-serif", 15)), PANEL_SIZE as i32 - 26);
    for (step, percent) in (0..).zip([0, 25, 50, 75, 100]) {
        let left = 20 + 80 * step;
        let swatch = get_load_color(f64::from(percent) / 100.0).filled();
        area.draw(&Rectangle::new(
            [(left, bottom), (left + 24, bottom + 12)],
            swatch,
        ))?;
        area.draw_text(&format!("{percent}%"), &font, (left + 30, bottom))?;
    }
    let notes = "Circles: hosts. Squares: switches. Orange: inside the bottleneck cut. \
                 Width: bandwidth. Links are offset to their right.";
    Ok(area.draw_text(notes, &font, (20, bottom - 24))?)
}

fn to_pixel((x, y): Position2d) -> (i32, i32) {
    let center = f64::from(PANEL_SIZE) / 2.0;
    ((center + x).round() as i32, (center + y).round() as i32)
}

/// Interpolates from light gray to dark blue. A saturated link is red.
fn get_load_color(load: f64) -> RGBColor {
    let blend = |idle: f64, busy: f64| (idle + load * (busy - idle)) as u8;
    match load < 1.0 {
        true => RGBColor(blend(220.0, 8.0), blend(220.0, 69.0), blend(220.0, 148.0)),
        false => RGBColor(200, 30, 45),
    }
}
