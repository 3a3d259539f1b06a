//! Rows as an SVG: a panel for each unit, and in it a line for each test over its sizes.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;

use super::options::Unit;
use super::report::{Row, size_name};
use crate::failure::{Failure, Result};

const PANEL: (u32, u32) = (900, 380);
const FONT: (&str, u32) = ("sans-serif", 15);

/// Refuses a path before any time is spent on measuring.
pub fn check(path: &Path) -> Result {
    let folder =
        path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let why = match path.extension() {
        _ if !folder.is_dir() => "its folder does not exist",
        Some(extension) if extension.eq_ignore_ascii_case("svg") => return Ok(()),
        _ => "only SVG can be drawn, so the name must end in .svg",
    };
    Err(Failure::Usage(format!("cannot plot to {path:?}: {why}")))
}

pub fn draw(rows: &[Row], path: &Path) -> Result {
    let mut svg = String::new();
    render(rows, &mut svg).map_err(|cause| Failure::cannot("draw the plot", cause))?;
    std::fs::write(path, svg)
        .map_err(|cause| Failure::cannot(format_args!("write {path:?}"), cause))
}

fn render(rows: &[Row], svg: &mut String) -> Result<(), Box<dyn Error>> {
    let mut units = vec![Unit::Microseconds, Unit::MillionsPerSecond, Unit::GigabytesPerSecond];
    units.retain(|unit| rows.iter().any(|row| row.test.unit() == *unit));
    let page =
        SVGBackend::with_string(svg, (PANEL.0, PANEL.1 * units.len() as u32)).into_drawing_area();
    page.fill(&WHITE)?;
    // Both axes are logarithmic, so neither can show a zero.
    let point = |row: &Row| (row.len.max(1) as f64, row.value().max(1e-6));
    for (unit, panel) in units.iter().zip(page.split_evenly((units.len(), 1))) {
        let rows: Vec<_> = rows.iter().filter(|row| row.test.unit() == *unit).collect();
        let span = |axis: fn((f64, f64)) -> f64, headroom: f64| {
            let values = || rows.iter().map(|row| axis(point(row)));
            (values().fold(f64::MAX, f64::min) / 1.5..values().fold(0.0, f64::max) * headroom)
                .log_scale()
        };
        let mut chart = ChartBuilder::on(&panel)
            .margin(15)
            .x_label_area_size(40)
            .y_label_area_size(70)
            .build_cartesian_2d(
                span(|point| point.0, 24.0).base(2.0),
                span(|point| point.1, 1.5),
            )?;
        let label = |len: &f64| size_name(len.round() as usize);
        chart
            .configure_mesh()
            .light_line_style(TRANSPARENT)
            .label_style(FONT)
            .y_desc(unit.name())
            .x_label_formatter(&label)
            .draw()?;
        for (index, line) in rows.chunk_by(|a, b| a.test == b.test).enumerate() {
            let style = Palette99::pick(index).stroke_width(2);
            chart
                .draw_series(
                    LineSeries::new(line.iter().map(|row| point(row)), style.filled())
                        .point_size(3),
                )?
                .label(format!("{} ({})", line[0].test.name(), line[0].transport))
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 18, y)], style));
        }
        chart
            .configure_series_labels()
            .position(SeriesLabelPosition::LowerRight)
            .label_font(FONT)
            .background_style(WHITE.mix(0.8))
            .draw()?;
    }
    Ok(page.present()?)
}
