//! Charts as SVG text, drawn by plotters.

use std::error::Error;

use plotters::coord::Shift;
use plotters::prelude::*;
use plotters::style::text_anchor::{HPos, Pos, VPos};

use super::labels::{Frame, arrange};
use crate::words::{plain, short};

type Drawn = Result<(), Box<dyn Error>>;
type Area<'a> = DrawingArea<SVGBackend<'a>, Shift>;

/// Okabe and Ito's colours, which the colour-blind can tell apart, and three darker ones.
const COLOURS: [RGBColor; 10] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
    RGBColor(90, 90, 90),
    RGBColor(120, 60, 160),
    RGBColor(130, 80, 30),
    RGBColor(140, 160, 0),
];
const INK: RGBColor = RGBColor(40, 44, 52);
const GRID: RGBColor = RGBColor(228, 231, 235);
/// The widths of a chart that shares its row, and of one that fills it.
pub(super) const HALF: u32 = 480;
pub(super) const FULL: u32 = 960;
const FONT: u32 = 16;
/// No font is at hand to measure, so a letter is taken to be this wide.
const LETTER: i32 = 7;
const LETTER_HEIGHT: i32 = 12;
const LINE: i32 = 20;
const LONGEST_NAME: usize = 48;

/// How the points of a series are shown.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Mark {
    Line,
    Dashes,
    Dots,
    Rings,
}

#[derive(Clone, Debug)]
pub(super) struct Series {
    /// Its entry in the legend; none if empty.
    pub(super) name: String,
    pub(super) colour: usize,
    pub(super) mark: Mark,
    pub(super) points: Vec<(f64, f64)>,
}

impl Series {
    pub(super) fn new(
        name: &str,
        colour: usize,
        mark: Mark,
        points: impl IntoIterator<Item = (f64, f64)>,
    ) -> Self {
        let points = points.into_iter().filter(|(x, y)| x.is_finite() && y.is_finite()).collect();
        Self { name: name.into(), colour, mark, points }
    }
}

/// Lines and points over two axes.
#[derive(Clone, Debug, Default)]
pub(super) struct Plot {
    pub(super) title: String,
    /// The names of the x and the y axis.
    pub(super) axes: [String; 2],
    /// Whether each is logarithmic. The others start at zero.
    pub(super) log: [bool; 2],
    pub(super) series: Vec<Series>,
    /// Dashed lines across the chart, each at a value of an axis and with a name.
    pub(super) rules: Vec<(usize, f64, String)>,
    /// Words beside points. Where they crowd, the later ones are left out.
    pub(super) labels: Vec<((f64, f64), String)>,
}

impl Plot {
    /// `None` if there is nothing to show.
    pub(super) fn svg(&self, width: u32) -> Option<String> {
        let shown = || self.series.iter().filter(|series| !series.points.is_empty());
        shown().next()?;
        let legend = shown().filter(|series| !series.name.is_empty());
        let legend: Vec<_> =
            legend.map(|series| (&*series.name, series.colour, series.mark)).collect();
        Some(render(&self.title, &legend, (width, 250 + width / 8), |area| self.draw(area)))
    }

    /// Where a value lies on an axis.
    fn place(&self, axis: usize, value: f64) -> f64 {
        if self.log[axis] { value.max(1e-3).log10() } else { value }
    }

    /// The ends of an axis, and its ticks if it is logarithmic.
    fn span(&self, axis: usize) -> (f64, f64, Vec<f64>) {
        let points = self.series.iter().flat_map(|series| &series.points);
        let rules = self.rules.iter().filter(|rule| rule.0 == axis).map(|rule| rule.1);
        let values = points.map(|&(x, y)| [x, y][axis]).chain(rules).map(|v| self.place(axis, v));
        let (least, most) = values.fold((f64::MAX, f64::MIN), |(a, b), v| (a.min(v), b.max(v)));
        if !self.log[axis] {
            let most = if most > 0.0 { 1.04 * most } else { 1.0 };
            let ticks = plotters::coord::types::RangedCoordf64::from(0.0..most).key_points(7_usize);
            return (0.0, most, ticks);
        }
        let pad = (0.04 * (most - least)).max((0.8 - (most - least)) / 2.0);
        let (least, most) = (least - pad, most + pad);
        let steps: &[f64] = match most - least {
            ..1.2 => &[1.0, 1.5, 2.0, 3.0, 5.0, 7.0],
            ..2.2 => &[1.0, 2.0, 5.0],
            ..3.6 => &[1.0, 3.0],
            _ => &[1.0],
        };
        let decades = least.floor() as i32..=most.ceil() as i32;
        let ticks =
            decades.flat_map(|decade| steps.iter().map(move |s| f64::from(decade) + s.log10()));
        (least, most, ticks.filter(|tick| (least..=most).contains(tick)).collect())
    }

    fn draw(&self, area: &Area) -> Drawn {
        let [(left, right, x_ticks), (bottom, top, y_ticks)] = [0, 1].map(|axis| self.span(axis));
        let mut chart = ChartBuilder::on(area)
            .margin_left(6)
            .margin_right(28)
            .x_label_area_size(44)
            .y_label_area_size(76)
            .build_cartesian_2d(left..right, bottom..top)?;
        // The ticks are placed here, as a logarithmic axis is a linear one of exponents.
        let mut mesh = chart.configure_mesh();
        mesh.disable_mesh().x_labels(0).y_labels(0).axis_style(INK).axis_desc_style(text());
        mesh.x_desc(&self.axes[0]).y_desc(&self.axes[1]).draw()?;
        let across =
            |axis: usize, at: f64| [[(at, bottom), (at, top)], [(left, at), (right, at)]][axis];
        for (axis, ticks) in [x_ticks, y_ticks].into_iter().enumerate() {
            let (offset, anchor) = match axis {
                0 => ((0, 7), Pos::new(HPos::Center, VPos::Top)),
                _ => ((-7, 0), Pos::new(HPos::Right, VPos::Center)),
            };
            for tick in ticks {
                let label =
                    short(if self.log[axis] { 10_f64.powf(tick) * (1.0 + 1e-9) } else { tick });
                let label = Text::new(label, offset, text().pos(anchor));
                chart.plotting_area().draw(&(EmptyElement::at(across(axis, tick)[0]) + label))?;
                chart.draw_series(LineSeries::new(across(axis, tick), GRID))?;
            }
        }
        for (axis, value, name) in &self.rules {
            let ends = across(*axis, self.place(*axis, *value));
            chart.draw_series(DashedLineSeries::new(ends, 5, 4, INK.into()))?;
            let (at, offset) = [(ends[0], (-5, -4)), (ends[1], (-4, -4))][*axis];
            let label =
                Text::new(name.clone(), offset, text().pos(Pos::new(HPos::Right, VPos::Bottom)));
            chart.plotting_area().draw(&(EmptyElement::at(at) + label))?;
        }
        let place = |&(x, y): &(f64, f64)| (self.place(0, x), self.place(1, y));
        for Series { colour, mark, points, .. } in &self.series {
            let (points, style) = (points.iter().map(place), style(*colour, *mark));
            match mark {
                Mark::Line => chart.draw_series(LineSeries::new(points, style))?,
                Mark::Dashes => chart.draw_series(DashedLineSeries::new(points, 6, 4, style))?,
                _ => chart.draw_series(points.map(|at| Circle::new(at, 5, style)))?,
            };
        }
        let pixel = |at: &(f64, f64)| chart.backend_coord(&place(at));
        let dotted = self.series.iter().filter(|s| matches!(s.mark, Mark::Dots | Mark::Rings));
        let dots: Vec<_> = dotted.flat_map(|series| &series.points).map(pixel).collect();
        let size = |words: &str| (LETTER * words.chars().count() as i32, LETTER_HEIGHT);
        let frames: Vec<_> = self.labels.iter().map(|(at, w)| Frame(pixel(at), size(w))).collect();
        let (across, down) = chart.plotting_area().get_pixel_range();
        let inside = Frame((across.start, down.start), (across.len() as i32, down.len() as i32));
        for ((at, words), offset) in self.labels.iter().zip(arrange(&frames, &dots, inside)) {
            let Some(offset) = offset else { continue };
            let label = Text::new(words.clone(), offset, text());
            chart.plotting_area().draw(&(EmptyElement::at(place(at)) + label))?;
        }
        Ok(())
    }
}

/// A bar for each row, made of its `parts`. A bar far longer than the usual one is cut short.
pub(super) fn bars(title: &str, unit: &str, parts: &[&str], rows: &[(String, Vec<f64>)]) -> String {
    let legend: Vec<_> =
        parts.iter().enumerate().map(|(at, &name)| (name, at, Mark::Dots)).collect();
    let mut totals: Vec<f64> = rows.iter().map(|(_, values)| values.iter().sum()).collect();
    totals.sort_by(f64::total_cmp);
    let most = totals[totals.len() - 1].min(4.0 * totals[totals.len() / 2]).max(1e-3);
    let widest = rows.iter().map(|(name, _)| fitted(name).chars().count() as i32).max();
    render(title, &legend, (FULL, 50 + 28 * rows.len() as u32), |area| {
        let mut chart = ChartBuilder::on(area)
            .x_label_area_size(44)
            .margin_right(28)
            .margin_left(widest.unwrap_or(0) * LETTER + 24)
            .build_cartesian_2d(0.0..1.22 * most, 0.0..rows.len() as f64)?;
        let mut mesh = chart.configure_mesh();
        mesh.disable_y_mesh().max_light_lines(0).bold_line_style(GRID).axis_style(INK);
        mesh.label_style(text()).x_label_formatter(&|&x| short(x)).x_desc(unit).draw()?;
        let area = chart.plotting_area();
        for (row, (name, values)) in rows.iter().rev().enumerate() {
            let (y, mut total) = (row as f64 + 0.5, 0.0_f64);
            for (colour, value) in values.iter().enumerate() {
                let corners = [(total.min(most), y - 0.35), ((total + value).min(most), y + 0.35)];
                area.draw(&Rectangle::new(corners, style(colour, Mark::Dots)))?;
                total += value;
            }
            let sum = format!("{}{}", short(total), if total > most { " (cut)" } else { "" });
            for (x, words, offset, side) in
                [(0.0, fitted(name), -8, HPos::Right), (total.min(most), sum, 6, HPos::Left)]
            {
                let label = Text::new(words, (offset, 0), text().pos(Pos::new(side, VPos::Center)));
                area.draw(&(EmptyElement::at((x, y)) + label))?;
            }
        }
        Ok(())
    })
}

/// A title and a legend, above what `draw` makes of an area of `size`.
fn render(
    title: &str,
    legend: &[(&str, usize, Mark)],
    (width, height): (u32, u32),
    draw: impl FnOnce(&Area) -> Drawn,
) -> String {
    let (mut entries, mut at) = (Vec::new(), (8, 16 + LINE));
    for &(name, colour, mark) in legend {
        let (name, left) = (fitted(name), at.0);
        let needed = 40 + LETTER * name.chars().count() as i32;
        if left > 8 && left + needed > width as i32 {
            at = (8, at.1 + LINE);
        }
        entries.push((at, name, style(colour, mark), mark));
        at.0 += needed;
    }
    let (head, mut svg) = (at.1 + LINE, String::new());
    let drawn = || -> Drawn {
        let root =
            SVGBackend::with_string(&mut svg, (width, height + head as u32)).into_drawing_area();
        let left = Pos::new(HPos::Left, VPos::Center);
        root.fill(&WHITE)?;
        let bold = ("sans-serif", FONT + 2, FontStyle::Bold).into_font().color(&INK);
        root.draw(&Text::new(title, (8, 12), bold.pos(left)))?;
        for ((x, y), name, style, mark) in entries {
            let ends = [(x, y), (x + 18, y)];
            match mark {
                Mark::Line => root.draw(&PathElement::new(ends, style))?,
                Mark::Dashes => {
                    root.draw(&plotters::element::DashedPathElement::new(ends, 6, 4, style))?
                }
                _ => root.draw(&Circle::new((x + 10, y), 5, style))?,
            }
            root.draw(&Text::new(name, (x + 23, y), text().pos(left)))?;
        }
        draw(&root.split_vertically(head).1)?;
        Ok(root.present()?)
    };
    drawn().expect("drawing into a string cannot fail");
    svg
}

fn style(colour: usize, mark: Mark) -> ShapeStyle {
    let colour = COLOURS[colour % COLOURS.len()];
    if mark == Mark::Dots { colour.filled() } else { colour.stroke_width(2) }
}

fn text() -> TextStyle<'static> {
    ("sans-serif", FONT).into_font().color(&INK)
}

/// A name that fits. Of a long one the end is kept, where the runs of a comparison differ.
fn fitted(name: &str) -> String {
    match name.chars().count().checked_sub(LONGEST_NAME + 1) {
        Some(extra) => format!("…{}", plain(name).chars().skip(extra + 2).collect::<String>()),
        None => plain(name),
    }
}
