//! Latency by percentile, as SVG.

use plotters::prelude::*;

use crate::PERCENTILES;

/// Okabe and Ito's colours, which stay apart for colour-blind readers.
const COLOURS: [RGBColor; 7] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(0, 0, 0),
];

/// A line for each contender, through its microseconds at each of the percentiles.
pub fn percentiles(title: &str, lines: &[(&str, Vec<f64>)]) -> String {
    let mut svg = String::new();
    draw(SVGBackend::with_string(&mut svg, (760, 300)), title, lines).unwrap();
    svg
}

fn draw(svg: SVGBackend, title: &str, lines: &[(&str, Vec<f64>)]) -> Result<(), Box<dyn std::error::Error>> {
    let decades = || lines.iter().flat_map(|(_, times)| times).map(|time| time.max(0.01).log10());
    let (least, most) = (decades().fold(f64::MAX, f64::min).floor(), decades().fold(f64::MIN, f64::max).floor() + 1.0);
    let area = svg.into_drawing_area();
    area.fill(&WHITE)?;
    let (graph, legend) = area.titled(title, ("sans-serif", 18))?.split_horizontally(500);
    let mut chart = ChartBuilder::on(&graph)
        .margin(10)
        .margin_right(30)
        .x_label_area_size(24)
        .y_label_area_size(60)
        .build_cartesian_2d(0..PERCENTILES.len() - 1, (10f64.powf(least)..10f64.powf(most)).log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 15))
        .x_label_formatter(&|at| format!("p{}", PERCENTILES[*at].1))
        .y_label_formatter(&|time| match *time < 999.0 {
            true => format!("{} µs", *time as f32),
            false => format!("{} ms", (time / 1e3) as f32),
        })
        .draw()?;
    for (((name, times), colour), y) in lines.iter().zip(COLOURS.iter().cycle()).zip((20..).step_by(22)) {
        let stroke = colour.stroke_width(2);
        chart.draw_series(LineSeries::new(times.iter().copied().enumerate(), stroke))?;
        legend.draw(&PathElement::new([(0, y + 5), (18, y + 5)], stroke))?;
        legend.draw(&Text::new(*name, (24, y), ("sans-serif", 15)))?;
    }
    Ok(area.present()?)
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_stay_text_and_the_axes_cover_the_times() {
        let svg = super::percentiles("a < b", &[("ours & theirs", vec![0.3, 2.0, 40.0, 900.0, 12_000.0])]);
        for label in ["a &lt; b", "ours &amp; theirs", "1 µs", "100 ms", "p99.99"] {
            assert!(svg.contains(label), "no {label} in {svg}");
        }
    }
}
