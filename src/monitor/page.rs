//! The live page: plain HTML and SVG that reloads each second. It has no script, and loads nothing else.

use std::fmt::{self, Display, Write};
use std::time::{Duration, SystemTime};

use super::rates::{Rates, StageRates};
use crate::StageReport;

/// The width and height of a stage's card, and the distance between the origins of adjacent cards.
const CARD_SIZE: (usize, usize) = (196, 132);
const CARD_PITCH: (usize, usize) = (240, 156);

pub(super) fn render(rates: &Rates) -> String {
    let mut html = String::new();
    // Writing to a string cannot fail.
    let _ = write_page(&mut html, rates);
    html
}

fn write_page(html: &mut String, rates: &Rates) -> fmt::Result {
    let (report, name) = (&rates.report, Escaped(&rates.report.name));
    let (state, state_class) = (report.state.name(), if report.is_healthy() { "healthy" } else { "bad" });
    write!(
        html,
        r#"<!doctype html><html lang="en"><meta charset="utf-8"><meta http-equiv="refresh" content="1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'; img-src data:">
<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,"><title>{name} · spoutline</title>
<style>{}</style><h1>{name} <span class="state {state_class}">{state}</span></h1>
<p class="quiet">Up {} s. Rates and latency are over the last {:.1} s.</p>"#,
        include_str!("page.css"),
        report.elapsed.as_secs(),
        rates.period.as_secs_f64(),
    )?;
    for problem in report.problems() {
        write!(html, r#"<p class="problem">{}</p>"#, Escaped(problem))?;
    }
    write_graph(html, rates)?;

    html.push_str("<h2>Stages</h2>");
    let headings = ["In", "Out", "Acked", "Failed", "Lost", "Pending", "Queued", "Longest turn"];
    let row = |stage: &StageReport| {
        let counts =
            [stage.received, stage.emitted, stage.acked, stage.failed, stage.lost, stage.pending, stage.queued];
        let counts = counts.map(|count| count.to_string());
        [stage.name.clone()].into_iter().chain(counts).chain([format!("{:.1?}", stage.longest_turn)]).collect()
    };
    write_table(html, "figures", &[&["Stage"][..], &headings].concat(), report.stages.iter().map(row))?;

    html.push_str("<h2>Recent errors</h2>");
    let errors = report.incidents.iter().rev().take(8).map(|incident| {
        let age = SystemTime::now().duration_since(incident.at).unwrap_or_default();
        vec![format!("{} s ago", age.as_secs()), incident.failure.to_string().chars().take(500).collect()]
    });
    write_table(html, "errors", &["When", "Failure"], errors)?;

    html.push_str("<h2>Connectors and counters</h2>");
    let samples = report.metrics.samples().iter().map(|sample| {
        let labels: String = sample.labels.iter().map(|(label, value)| format!(" {label}={value}")).collect();
        vec![sample.stage.clone(), format!("{}{labels}", sample.name), sample.value.to_string()]
    });
    write_table(html, "samples", &["Stage", "Figure", "Value"], samples)
}

fn write_table(
    html: &mut String,
    class: &str,
    headings: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) -> fmt::Result {
    let mut rows = rows.peekable();
    if rows.peek().is_none() {
        return write!(html, r#"<p class="quiet">None.</p>"#);
    }
    write!(html, r#"<table class="{class}"><tr>"#)?;
    headings.iter().try_for_each(|heading| write!(html, "<th>{heading}"))?;
    for row in rows {
        html.push_str("<tr>");
        row.iter().try_for_each(|cell| write!(html, "<td>{}", Escaped(cell)))?;
    }
    write!(html, "</table>")
}

/// Writes the topology as SVG. Each stage is one column to the right of its rightmost input.
fn write_graph(html: &mut String, rates: &Rates) -> fmt::Result {
    let (stages, bottleneck) = (&rates.report.stages, rates.find_bottleneck());
    let (mut positions, mut heights) = (Vec::<(usize, usize)>::new(), vec![0; stages.len()]);
    for stage in stages {
        let column = stage.inputs.iter().map(|&input| positions[input].0 + 1).max().unwrap_or(0);
        let row = stage.inputs.iter().map(|&input| positions[input].1).min().unwrap_or(0).max(heights[column]);
        positions.push((column, row));
        heights[column] = row + 1;
    }
    let get_origin = |index: usize| (positions[index].0 * CARD_PITCH.0 + 2, positions[index].1 * CARD_PITCH.1 + 2);
    let (right, bottom) =
        (0..stages.len()).map(get_origin).fold((0, 0), |(right, bottom), (x, y)| (x.max(right), y.max(bottom)));
    let (width, height) = (right + CARD_SIZE.0 + 2, bottom + CARD_SIZE.1 + 2);
    write!(html, r#"<div class="graph"><svg viewBox="0 0 {width} {height}" width="{width}" role="img">"#)?;
    for (index, stage) in stages.iter().enumerate() {
        for &input in &stage.inputs {
            let ((x0, y0), (x1, y1)) = (get_origin(input), get_origin(index));
            let (x0, y0, y1) = (x0 + CARD_SIZE.0, y0 + CARD_SIZE.1 / 2, y1 + CARD_SIZE.1 / 2);
            let bend = x0.midpoint(x1);
            write!(html, r#"<path d="M{x0} {y0} C{bend} {y0} {bend} {y1} {x1} {y1} m-7 -5 l7 5 l-7 5"/>"#)?;
        }
    }
    for (index, (stage, rates)) in stages.iter().zip(&rates.stages).enumerate() {
        write_card(html, get_origin(index), stage, rates, bottleneck == Some(index))?;
    }
    write!(html, "</svg></div>")
}

fn write_card(
    html: &mut String,
    (x, y): (usize, usize),
    stage: &StageReport,
    rates: &StageRates,
    is_bottleneck: bool,
) -> fmt::Result {
    let (class, badge) = if is_bottleneck { ("bottleneck", "bottleneck") } else { ("stage", "") };
    let mut cores: Vec<_> = stage.cores.iter().flatten().collect();
    cores.sort();
    cores.dedup();
    let core_label = match cores[..] {
        [] => "unpinned".to_owned(),
        [core] => format!("core {core}"),
        [first, second] => format!("cores {first}, {second}"),
        _ => format!("{} cores", cores.len()),
    };
    let tasks = stage.cores.len();
    let flow = match stage.inputs[..] {
        [] => format!("{} out", format_rate(rates.emitted)),
        _ if stage.emitted == 0 => format!("{} in", format_rate(rates.received)),
        _ => format!("{} → {}", format_rate(rates.received), format_rate(rates.emitted)),
    };
    let [p50, p99]: [Duration; 2] = [50.0, 99.0].map(|percent| rates.latency.percentile(percent));
    let [busy, blocked] = [rates.busy, rates.blocked.min(1.0 - rates.busy)].map(|ratio| ratio * 172.0);
    write!(
        html,
        r#"<g class="{class}" transform="translate({x} {y})"><title>{name}</title><rect width="{}" height="{}" rx="8"/>
<text x="12" y="24" class="name">{short}</text><text x="184" y="42" class="badge">{badge}</text>
<text x="12" y="42" class="quiet">{tasks} × {core_label}</text><text x="12" y="67" class="flow">{flow}</text>
<text x="12" y="86" class="quiet">p50 {p50:.1?} · p99 {p99:.1?}</text>
<rect class="track" x="12" y="96" width="172" height="7"/><rect class="busy" x="12" y="96" width="{busy:.0}" height="7"/>
<rect class="blocked" x="{:.0}" y="96" width="{blocked:.0}" height="7"/>
<text x="12" y="120" class="quiet">busy {:.0}% · held back {:.0}%</text></g>"#,
        CARD_SIZE.0,
        CARD_SIZE.1,
        12.0 + busy,
        rates.busy * 100.0,
        rates.blocked * 100.0,
        name = Escaped(&stage.name),
        short = Escaped(&stage.name.chars().take(20).collect::<String>()),
    )
}

/// Displays a string with HTML escaping.
struct Escaped<'a>(&'a str);

impl Display for Escaped<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.chars().try_for_each(|c| match c {
            '&' | '<' | '>' | '"' | '\'' => write!(f, "&#{};", u32::from(c)),
            _ => f.write_char(c),
        })
    }
}

fn format_rate(rate: f64) -> String {
    match rate {
        1e6.. => format!("{:.1} M/s", rate / 1e6),
        1e3.. => format!("{:.1} k/s", rate / 1e3),
        _ => format!("{rate:.0}/s"),
    }
}
